# In the format of envoyproxy/ratelimit.
domain: edge
descriptors:
  - key: remote_address
    rate_limit:
      unit: minute
      requests_per_unit: 600
