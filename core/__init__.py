"""The converter itself: readers, the builder, lowering, passes, targets and the writer."""
