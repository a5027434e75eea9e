"""Detection heads: anchors, box arithmetic, suppression, proposals and pooling over regions."""
