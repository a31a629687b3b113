"""Turns stored columns into what their writer's own reader gives, or into the types that a user asks for.

This covers Spark's ML vectors and INT96 timestamps, whole numbers stored as decimals, the tensors of Ray Data
and Arrow, pandas' indexes and ordered categories, Hugging Face's `Json` and file features, Lance's bfloat16,
and the `features.json` of TensorFlow Datasets. No writer is imported, and nothing is unpickled. A conversion
can make rows larger and so the default shuffle window smaller. A checkpoint that is refused for that reason
names the `shuffle_window` to pass.
"""
