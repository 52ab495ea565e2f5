"""Storing a fit, in a netCDF file or a pickle, without any of the rows that it was fitted to.

- ``storable.py`` gives every fit its ``save`` method and its pickled form.
- ``without_rows.py`` takes the data out of a fit, for both.
- ``writing.py`` says what a file holds, and ``loading.py`` makes a fit of it again.
- ``plain_data.py`` describes Python values as JSON, so that loading need run no code.
- ``netcdf.py`` writes and reads the file itself.
"""
