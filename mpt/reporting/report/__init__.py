"""`mpt report`: reads the folders of runs, and makes a picture or a web page of them."""
