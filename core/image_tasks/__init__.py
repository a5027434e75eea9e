"""What an image model does: its task, labels and preprocessing, independent of the toolkit that trained it."""
