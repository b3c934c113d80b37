"""One `fit`, the mechanisms that it runs, and what plugs into its loop."""
