"""HTTP headers that the client and the service share."""

REQUEST_ID = "Raytrain-Request"  # random, and the same in each repeat of one request
VERSION = "Raytrain-Version"  # the sender's release, in a request and in an answer
HOME_ID = "Raytrain-Home"  # which home answered, since another may come to listen at the same address
