"""What the type rules of several families of ops share."""
