"""A federation across hosts, on Flower's SuperLink and SuperNodes under Docker Compose.

On the operator's host: `folder`, `bundle`, `image` and `demo`. In the SuperLink's container:
`link`, `submit` and `server`. In a silo's containers: `relay`, `trainer` and `check`.
"""
