"""The hand-over of a table with randomized labels to another party, and its reading back."""
