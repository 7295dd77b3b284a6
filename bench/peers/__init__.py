"""A script for each trainer that troupe is measured beside."""
