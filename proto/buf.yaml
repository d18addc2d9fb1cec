version: v2
lint:
  use:
    - STANDARD
  ignore:
    # These carry the names that Google gave them.
    - google
