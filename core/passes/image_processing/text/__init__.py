"""The graph forms of text detection and recognition: DB postprocessing, crops and decoding."""
