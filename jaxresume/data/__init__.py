"""The order of the records, and the Grain pipeline that reads them."""
