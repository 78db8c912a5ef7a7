"""The kernels for weights that stay packed in blocks: a product, and a gather of rows."""
