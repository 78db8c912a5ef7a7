"""Float products that first lay a chunk of their terms out in scratch memory."""
