"""Moves entries from a prefill server's store to a decode server's.

prefill host                                       decode host
store:  `Lender`    <-- ZeroMQ, encrypted -------  store:  `PeerSource`
  | memory                                           ^ checks each entry, and copies it
NIXL process        --- NIXL, a one-sided read ->  NIXL process, into a staging area
"""
