"""Each backend converts one library's habits to the contract."""
