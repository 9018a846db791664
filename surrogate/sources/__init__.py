"""The sources from which a config can obtain its model. `registry` lists them."""
