"""`attributes`: the state of an ordinary object, as plain values that any store can hold.

Plain values, lists, tuples and dicts are stored as they are. Anything else becomes a dict whose key
`KIND` says what it was. Each value has a path, such as `env.history[3]`, by which errors name it.

A value that the object has held since the start is restored in place, so references to it stay
good. One that the run replaced is replaced, because the first may belong to someone else.
"""
