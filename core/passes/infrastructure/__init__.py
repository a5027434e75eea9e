"""The `Pass` interface, the pass manager, the rewrite driver and shared matchers."""
