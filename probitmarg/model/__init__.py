"""What is fitted: links, random terms, the layout of the parameters, and simulation."""
