"""What is known of other libraries, in one file each. Importing these files loads none of the libraries."""
