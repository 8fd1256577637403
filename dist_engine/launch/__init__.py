"""Starting a cluster: fits the settings to the devices, gathers the hosts, and starts the ranks."""
