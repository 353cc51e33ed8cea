"""Everything that patches torch. Turns torch's calls into calls on the layers below."""
