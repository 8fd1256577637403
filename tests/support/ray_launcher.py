"""The `ray` command, but one that finds its own address without connecting to a public DNS server."""

import os

SWITCH = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"

if __name__ == "__main__":
    os.environ[SWITCH] = "1"  # at 0, Ray would not join a cluster
    from ray._private import services
    from ray.scripts.scripts import main

    services.node_ip_address_from_perspective = lambda *_: os.environ["POD_IP"]
    os.environ[SWITCH] = "0"
    main()
