"""Measures memory in a trial of `gradscope memory`. It is too costly for `trace`, which builds none of it.

The allocator says how much is in use (`ledger`), `moments` say what the program was doing at each allocation, and
`storages` say which tensor it became. `meter` feeds all three, and `peak` joins them.
"""
