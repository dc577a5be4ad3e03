/* A key is a Redis hash named kmint:FORMAT:KEY, with a sealed record for each build of the compiler.
 *
 * Each request has a connection of its own. Only a local miss comes here, so that costs little, and no
 * connection can go stale, be shared by threads or be inherited by a child. */
#include "store/remote.h"

#include "base/error.h"
#include "base/util.h"
#include "store/store.h"

#include <ctype.h>
#include <errno.h>
#include <hiredis/hiredis.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/socket.h>
#include <sys/time.h>

struct km_remote {
    char *url; /* a copy, which the four strings below point into */
    const char *user, *password, *host, *database;
    int port;
    char name[300];
    double timeout_seconds, rest_seconds;
    _Atomic double skip_until;        /* after a failed read, no request is made before this time */
    _Atomic double skip_writes_until; /* after a failed write; a user who may only read goes on reading */
};

/* Ends a string at `mark` and returns what followed it; NULL if `mark` is. */
static char *cut(char *mark) {
    if (!mark)
        return NULL;
    *mark = '\0';
    return mark + 1;
}

static const char *percent_decoded(char *text) {
    char *out = text;
    for (const char *in = text; *in; in++, out++) {
        *out = *in;
        if (in[0] == '%' && isxdigit((unsigned char)in[1]) && isxdigit((unsigned char)in[2])) {
            *out = (char)strtol((const char[]){in[1], in[2], '\0'}, NULL, 16);
            in += 2;
        }
    }
    *out = '\0';
    return text;
}

static bool consists_of(const char *text, const char *letters, size_t longest) {
    return text[0] && strlen(text) <= longest && text[strspn(text, letters)] == '\0';
}

static bool parse_address(char *text, km_remote *remote) {
    char *address = cut(strrchr(text, '@'));
    if (address) {
        char *password = cut(strchr(text, ':'));
        remote->user = password && text[0] ? percent_decoded(text) : NULL;
        remote->password = percent_decoded(password ? password : text);
    } else {
        address = text;
    }
    const char *database = cut(strchr(address, '/'));
    remote->database = database && database[0] ? database : NULL;
    char *after_host = address[0] == '[' ? cut(strchr(++address, ']')) : address;
    if (!after_host)
        return false;
    const char *port = cut(strchr(after_host, ':'));
    remote->host = address;
    remote->port = !port ? 6379 : consists_of(port, "0123456789", 5) ? (int)strtol(port, NULL, 10) : 0;
    snprintf(remote->name, sizeof remote->name, "%s:%d", remote->host, remote->port);
    return consists_of(address, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_:%", 255) &&
           remote->port > 0 && remote->port <= UINT16_MAX &&
           (!remote->database || consists_of(remote->database, "0123456789", 9));
}

kmint_status km_remote_open(const char *url, double timeout_seconds, double rest_seconds,
                            km_remote **remote) {
    static const char scheme[] = "redis://";
    if (strncasecmp(url, "rediss:", strlen("rediss:")) == 0)
        return km_fail(KMINT_ERROR_UNSUPPORTED, "KMINT_REMOTE: rediss:// needs TLS, which kmint does not "
                                                "speak; point redis:// at a TLS proxy on this node");
    km_remote *opened = calloc(1, sizeof *opened);
    if (!opened || !(opened->url = strdup(url))) {
        free(opened);
        return km_out_of_memory();
    }
    if (strncasecmp(url, scheme, strlen(scheme)) != 0 ||
        !parse_address(opened->url + strlen(scheme), opened)) {
        km_remote_close(opened);
        return km_fail(KMINT_ERROR_INVALID, "KMINT_REMOTE must read redis://[[user]:password@]host[:port]"
                                            "[/database]; its value may hold a password, so is not shown");
    }
    opened->timeout_seconds = timeout_seconds;
    opened->rest_seconds = rest_seconds;
    *remote = opened;
    return KMINT_OK;
}

void km_remote_close(km_remote *remote) {
    if (remote)
        free(remote->url);
    free(remote);
}

const char *km_remote_name(const km_remote *remote) {
    return remote->name;
}

static bool wait_for(const redisContext *link, short event, double deadline) {
    struct pollfd watched = {.fd = link->fd, .events = event};
    for (double left; (left = deadline - km_now()) > 0;)
        if (poll(&watched, 1, (int)(1000 * left) + 1) > 0)
            return true;
    km_set_error("it did not answer in time");
    return false;
}

/* Not redisCommand, which could raise SIGPIPE, and whose time-out starts again with every byte. */
static redisReply *ask(redisContext *link, double deadline, const char *format, ...) {
    char *command;
    va_list arguments;
    va_start(arguments, format);
    const int size = redisvFormatCommand(&command, format, arguments);
    va_end(arguments);
    if (size < 0) {
        km_set_error("out of memory");
        return NULL;
    }
    ssize_t sent = 0;
    while (sent < size && wait_for(link, POLLOUT, deadline)) {
        const ssize_t more =
            send(link->fd, command + sent, (size_t)(size - sent), MSG_NOSIGNAL | MSG_DONTWAIT);
        if (more < 0 && errno != EAGAIN && errno != EINTR) {
            km_set_error("%s", strerror(errno));
            break;
        }
        sent += km_max(more, 0);
    }
    redisFreeCommand(command);

    void *answer = NULL;
    while (sent == size && !answer && wait_for(link, POLLIN, deadline))
        if (redisBufferRead(link) != REDIS_OK || redisGetReplyFromReader(link, &answer) != REDIS_OK) {
            km_set_error("%s", link->errstr);
            return NULL;
        }
    redisReply *reply = answer;
    if (!reply || reply->type != REDIS_REPLY_ERROR)
        return reply;
    /* Only the error's code: the rest may repeat the command, password and all. */
    km_set_error("it answered %.*s with %.*s", (int)strcspn(format, " "), format,
                 (int)strspn(reply->str, "ABCDEFGHIJKLMNOPQRSTUVWXYZ"), reply->str);
    freeReplyObject(reply);
    return NULL;
}

static bool succeeded(redisReply *reply) {
    const bool answered = reply != NULL;
    freeReplyObject(reply);
    return answered;
}

/* With `sealed` it stores that record; without, it lists the key's records. */
static redisReply *request(const km_remote *remote, double seconds, km_key key, const char *compiler,
                           const km_buffer *sealed) {
    const double deadline = km_now() + seconds;
    const long microseconds = (long)(1e6 * seconds);
    redisContext *link = redisConnectWithTimeout(
        remote->host, remote->port, (struct timeval){microseconds / 1000000, microseconds % 1000000});
    bool ready = link && !link->err;
    if (!ready)
        km_set_error("%s", link ? link->errstr : "out of memory");
    if (ready && remote->user)
        ready = succeeded(ask(link, deadline, "AUTH %s %s", remote->user, remote->password));
    else if (ready && remote->password)
        ready = succeeded(ask(link, deadline, "AUTH %s", remote->password));
    if (ready && remote->database)
        ready = succeeded(ask(link, deadline, "SELECT %s", remote->database));

    redisReply *reply = NULL;
    const km_key_text name = km_key_format(key);
    if (ready && sealed)
        reply = ask(link, deadline, "HSET kmint:%d:%s %s %b", KM_STORE_FORMAT, name.hex, compiler,
                    sealed->data, sealed->size);
    else if (ready)
        reply = ask(link, deadline, "HVALS kmint:%d:%s", KM_STORE_FORMAT, name.hex);
    redisFree(link);
    return reply;
}

static km_outcome back_off(km_remote *remote, _Atomic double *skip_until, const char *action) {
    *skip_until = km_now() + remote->rest_seconds;
    km_set_error("cannot %s the remote %s: %s", action, remote->name, kmint_last_error());
    return KM_UNAVAILABLE;
}

static km_outcome find(km_remote *remote, double seconds, const km_query *query, km_buffer *sealed,
                       km_record *record) {
    redisReply *reply = request(remote, seconds, query->key, NULL, NULL);
    if (!reply)
        return back_off(remote, &remote->skip_until, "read");
    remote->skip_until = 0;
    km_outcome outcome = KM_ABSENT;
    for (size_t i = 0; reply->type == REDIS_REPLY_ARRAY && i < reply->elements && outcome != KM_DONE; i++) {
        sealed->size = 0;
        km_buffer_append(sealed, reply->element[i]->str, reply->element[i]->str ? reply->element[i]->len : 0);
        const km_outcome verdict =
            km_record_unseal(sealed->data, sealed->size, record) ? km_query_judge(query, record) : KM_DAMAGED;
        if (verdict == KM_DONE || verdict > outcome)
            outcome = verdict;
    }
    freeReplyObject(reply);
    if (outcome == KM_DAMAGED)
        km_set_error("kernel %s on the remote %s fails its checksum", km_key_format(query->key).hex,
                     remote->name);
    return outcome;
}

km_outcome km_remote_find(km_remote *remote, const km_query *query, km_buffer *sealed, km_record *record) {
    if (km_now() < remote->skip_until)
        return KM_ABSENT;
    return find(remote, remote->timeout_seconds, query, sealed, record);
}

km_outcome km_remote_insist(km_remote *remote, const km_query *query, km_buffer *sealed, km_record *record) {
    const double timeouts = km_now() < remote->skip_until ? 1 : 10;
    return find(remote, timeouts * remote->timeout_seconds, query, sealed, record);
}

km_outcome km_remote_put(km_remote *remote, const km_record *record) {
    if (km_now() < remote->skip_until || km_now() < remote->skip_writes_until)
        return KM_ABSENT;
    km_buffer sealed = {0};
    km_record_seal(record, &sealed);
    const bool stored =
        km_buffer_status(&sealed) == KMINT_OK &&
        succeeded(request(remote, remote->timeout_seconds, record->key, record->compiler, &sealed));
    km_buffer_free(&sealed);
    return stored ? KM_DONE : back_off(remote, &remote->skip_writes_until, "write to");
}
