"""Autograd graphs as pictures: nodes are grouped into calls, folded into boxes, written as DOT and laid out."""
