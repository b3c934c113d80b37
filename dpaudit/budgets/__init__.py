"""What does a mechanism cost, with no training? Each kind is a module with a spec and a `budget` function."""
