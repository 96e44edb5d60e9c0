version: v2
modules:
  - path: protos
lint:
  use:
    - STANDARD
  except:
    # The files lie in the Python package that is generated from them.
    - PACKAGE_DIRECTORY_MATCH
    # A call and its streaming form take the same messages.
    - RPC_REQUEST_RESPONSE_UNIQUE
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
breaking:
  use:
    - FILE
