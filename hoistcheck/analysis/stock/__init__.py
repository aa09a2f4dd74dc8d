"""What unmodified IREE hoists and folds, and what a compiled module keeps."""
