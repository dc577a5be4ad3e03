/* The shared tier: sealed records on a Redis or Valkey server. Thread-safe, and usable in a forked child. */
#pragma once

#include "store/record.h"

typedef struct km_remote km_remote;

/* Reads redis://[[user]:password@]host[:port][/database], and does not connect. After a request has failed,
 * or taken `timeout_seconds`, no request is made for `rest_seconds`. No message holds the password. */
kmint_status km_remote_open(const char *url, double timeout_seconds, double rest_seconds, km_remote **remote);
void km_remote_close(km_remote *remote);

/* "host:port" */
const char *km_remote_name(const km_remote *remote);

/* As km_store_find and km_store_put. During the `rest_seconds` after a failure, these return KM_ABSENT. */
km_outcome km_remote_find(km_remote *remote, const km_query *query, km_buffer *sealed, km_record *record);
km_outcome km_remote_put(km_remote *remote, const km_record *record);

/* As km_remote_find, for a caller that cannot compile: it asks even just after a failure. It waits ten times
 * the usual time-out, which rides out a pause of the server, unless the previous request failed too. */
km_outcome km_remote_insist(km_remote *remote, const km_query *query, km_buffer *sealed, km_record *record);
