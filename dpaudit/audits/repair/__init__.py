"""What a search for a remedy reports. An audit can hold it too. The search itself is in `studies/remedy`."""
