"""The likelihood of rows that have two-sided cells, such as intervals and counts.

``method`` chooses for each row between a sum over its ``corners`` and an integral over the
``frailties``. ``counts`` bounds the number of two-sided cells ahead of time, since that number
decides what is compiled.
"""
