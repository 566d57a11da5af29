"""What training would see: the plan as data, examples with their masks, and both for a terminal and as a page."""
