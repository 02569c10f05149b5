"""From groups to datums in the driver (`datums`), and from datums to gradients on the ranks (`steps`).

`catalog` names each algorithm's parts. The driver imports it, so no module here imports torch at its top.
"""
