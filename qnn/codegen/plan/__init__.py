"""From a legalized graph to kernel calls on buffers."""
