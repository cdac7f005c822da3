"""In-memory data types, task sampling and augmentation."""
