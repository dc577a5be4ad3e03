/* The shared tier, against a redis-server that each test starts on loopback. */
#include "unit/cache_support.h"

#include "base/util.h"
#include "support/program.h"

#include <arpa/inet.h>
#include <hiredis/hiredis.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#define PASSWORD "s3cret:@/%"
#define ENCODED_PASSWORD "s3cret%3A%40%2f%25"

static pid_t server;
static int port;
static redisContext *admin;

/* Binds a socket to a free port of the loopback address, and sets `port`. */
static int bind_free_port(void) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    socklen_t size = sizeof address;
    const int bound = socket(AF_INET, SOCK_STREAM, 0);
    cr_assert(bound >= 0 && bind(bound, (struct sockaddr *)&address, size) == 0 &&
              getsockname(bound, (struct sockaddr *)&address, &size) == 0);
    port = ntohs(address.sin_port);
    return bound;
}

/* Returns the reply's number, if it is one. */
static long long tell_server(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    redisReply *reply = redisvCommand(admin, format, arguments);
    va_end(arguments);
    cr_assert(reply && reply->type != REDIS_REPLY_ERROR, "%s: %s", format,
              reply ? reply->str : admin->errstr);
    const long long number = reply->integer;
    freeReplyObject(reply);
    return number;
}

static void start_server(void) {
    close(bind_free_port());
    char port_text[8];
    snprintf(port_text, sizeof port_text, "%d", port);
    const char *folder = km_test_folder();
    if ((server = km_fork_child()) == 0) {
        execlp("redis-server", "redis-server", "--bind", "127.0.0.1", "--port", port_text, "--save", "",
               "--dir", folder, "--logfile", "redis.log", "--requirepass", PASSWORD, NULL);
        _exit(127);
    }
    for (const double limit = km_now() + 20; (admin = redisConnect("127.0.0.1", port))->err; usleep(5000)) {
        redisFree(admin);
        if (km_now() > limit)
            cr_assert_fail("redis-server did not start; scripts/test installs it");
    }
    tell_server("AUTH %s", PASSWORD);
}

static void stop_server(void) {
    kill(server, SIGKILL);
    km_exit_status_of(server);
    redisFree(admin);
}

static km_settings node_settings(const char *name, const char *login, const char *database) {
    static char url[256];
    snprintf(url, sizeof url, "redis://%s127.0.0.1:%d%s", login, port, database);
    km_settings settings = km_cache_settings(name);
    settings.remote = url;
    settings.deadlines.remote = 10; /* the test's machine may be busy */
    return settings;
}

static km_jit *open_node(const char *name) {
    return km_jit_of(node_settings(name, ":" ENCODED_PASSWORD "@", ""));
}

Test(cache_remote, a_second_empty_node_compiles_nothing) {
    start_server();
    km_jit *first = open_node("first"), *second = open_node("second");
    for (int i = 0; i < 3; i++) {
        const km_fetched made = km_fetch_tiny(first, i);
        const km_fetched shared = km_fetch_tiny(second, i);
        KM_ASSERT_FROM(shared, KM_FROM_REMOTE);
        cr_assert_arr_eq(&made.digest, &shared.digest, sizeof(km_key));
        KM_ASSERT_FROM(km_fetch_tiny(second, i), KM_FROM_CACHE);
    }
    cr_assert(km_stats_of(second).compiled == 0 && km_stats_of(second).remote_hits == 3);
    cr_assert_eq(km_warning_count(), 0, "%s", km_warnings());
    km_jit_close(first);
    km_jit_close(second);
    stop_server();
}

Test(cache_remote, a_damaged_or_misfiled_entry_is_replaced) {
    start_server();
    const char *scripts[] = {
        "local f = redis.call('HKEYS', KEYS[2])[1]; local v = redis.call('HGET', KEYS[2], f);"
        "return redis.call('HSET', KEYS[2], f, v:sub(1, -2))",
        "local f = redis.call('HKEYS', KEYS[1])[1];"
        "return redis.call('HSET', KEYS[2], f, redis.call('HGET', KEYS[1], f))",
    };
    km_jit *jit = open_node("first");
    km_key_text keys[2];
    for (int i = 0; i < 2; i++) {
        km_unit unit;
        km_tiny_unit(i, "sm_90a", &unit);
        keys[i] = km_key_format(km_unit_key(&unit));
        km_unit_free(&unit);
        KM_ASSERT_FROM(km_fetch_tiny(jit, i), KM_FROM_COMPILER);
    }
    km_jit_close(jit);
    for (int i = 0; i < 2; i++) {
        tell_server("EVAL %s 2 kmint:1:%s kmint:1:%s", scripts[i], keys[0].hex, keys[1].hex);
        jit = open_node(i ? "second" : "third");
        KM_ASSERT_FROM(km_fetch_tiny(jit, 1), KM_FROM_COMPILER);
        km_assert_one_warning("fails its checksum");
        km_jit_close(jit);
    }
    jit = open_node("last");
    KM_ASSERT_FROM(km_fetch_tiny(jit, 1), KM_FROM_REMOTE);
    km_jit_close(jit);
    stop_server();
}

Test(cache_remote, users_and_databases_are_honoured_and_passwords_never_logged) {
    start_server();
    tell_server("ACL SETUSER writer on >pen ~kmint:* +hvals +hset +select");
    tell_server("ACL SETUSER reader on >lamp ~kmint:* +hvals +select");
    km_jit *jit = km_jit_of(node_settings("writer", "writer:pen@", "/3"));
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
    km_jit_close(jit);
    cr_assert_eq(tell_server("DBSIZE"), 0, "wrote to database 0");

    jit = km_jit_of(node_settings("reader", "reader:lamp@", "/3"));
    KM_ASSERT_FROM(km_fetch_tiny(jit, 1), KM_FROM_COMPILER);
    km_assert_one_warning("HSET with NOPERM");
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_REMOTE);
    km_jit_close(jit);

    km_settings settings = node_settings("stranger", "reader:mistyped@", "/3");
    settings.logger.level = KMINT_LOG_DEBUG;
    jit = km_jit_of(settings);
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
    cr_assert(strstr(km_warnings(), "WRONGPASS") && !strstr(km_warnings(), "mistyped"), "%s", km_warnings());
    km_jit_close(jit);
    stop_server();
}

Test(cache_remote, a_hung_server_costs_one_time_out_and_is_tried_again_later) {
    start_server();
    km_settings settings = node_settings("node", ENCODED_PASSWORD "@", "");
    settings.deadlines.remote = 0.5;
    settings.deadlines.remote_rest = 1;
    km_jit *jit = km_jit_of(settings);
    const km_record record = km_made_up_record(0, 100);
    const km_query query = {.key = record.key};
    km_buffer sealed = {0};
    km_record found;

    kill(server, SIGSTOP);
    const double start = km_now();
    cr_assert_eq(km_remote_find(jit->remote, &query, &sealed, &found), KM_UNAVAILABLE);
    const double failed = km_now();
    cr_assert(failed - start >= 0.5 && failed - start < 2 && strstr(kmint_last_error(), "in time"));
    cr_assert_eq(km_remote_find(jit->remote, &query, &sealed, &found), KM_ABSENT);
    cr_assert_eq(km_remote_put(jit->remote, &record), KM_ABSENT);

    kill(server, SIGCONT);
    usleep(1000000);
    cr_assert_eq(km_remote_put(jit->remote, &record), KM_DONE, "%s", kmint_last_error());
    cr_assert_eq(km_remote_find(jit->remote, &query, &sealed, &found), KM_DONE);
    km_buffer_free(&sealed);
    km_jit_close(jit);
    stop_server();
}

Test(cache_remote, a_node_that_may_not_compile_outlasts_a_pause_and_always_asks_again) {
    start_server();
    km_jit *jit = open_node("builder");
    for (int i = 0; i < 3; i++)
        KM_ASSERT_FROM(km_fetch_tiny(jit, i), KM_FROM_COMPILER);
    km_jit_close(jit);
    km_settings settings = node_settings("server", ENCODED_PASSWORD "@", "");
    settings.may_compile = false;
    settings.deadlines.remote = 0.2;
    jit = km_jit_of(settings);
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_REMOTE);

    tell_server("CLIENT PAUSE 500");
    KM_ASSERT_FROM(km_fetch_tiny(jit, 1), KM_FROM_REMOTE);

    kill(server, SIGSTOP);
    KM_ASSERT_FAILS(km_fetch_tiny(jit, 2).status, KMINT_ERROR_NOT_CACHED, "did not answer in time");
    const double start = km_now();
    KM_ASSERT_FAILS(km_fetch_tiny(jit, 2).status, KMINT_ERROR_NOT_CACHED, "did not answer in time");
    cr_assert_lt(km_now() - start, 1.5, "only the first wait is long");
    kill(server, SIGCONT);
    tell_server("PING");
    KM_ASSERT_FROM(km_fetch_tiny(jit, 2), KM_FROM_REMOTE);
    km_jit_close(jit);
    stop_server();
}

static const km_run *warm_as(const char *login, int exit_status) {
    return km_exited(
        km_shell("KMINT_REMOTE=redis://%s@127.0.0.1:%d kmint warm m.json --target h100 -j 2 --json", login,
                 port),
        exit_status);
}

Test(cache_remote, warm_fails_unless_every_kernel_is_on_it, .init = km_enter_scratch,
     .fini = km_leave_scratch) {
    start_server();
    tell_server("ACL SETUSER writer on >pen ~kmint:* +hvals +hset");
    tell_server("ACL SETUSER reader on >lamp ~kmint:* +hvals");
    km_write_tiny_manifest("m.json", 3);
    const km_run *run = warm_as("writer:mistyped", 1);
    km_assert_contains(run->err, "WRONGPASS");
    cr_assert(km_report_count(run, "/compiled") == 3 && km_report_count(run, "/not_on_remote") == 3);
    km_assert_contains(warm_as("reader:lamp", 1)->err, "3 of 3 kernels are not on the remote");

    /* What the node already had is sent too, and then a reader has nothing left to send. */
    cr_assert_eq(km_report_count(warm_as("writer:pen", 0), "/compiled"), 0);
    cr_assert_eq(tell_server("DBSIZE"), 3);
    cr_assert_str_empty(warm_as("reader:lamp", 0)->err);
    stop_server();

    const int silent = bind_free_port(); /* ours, but not listening */
    km_assert_contains(warm_as("writer:pen", 1)->err, "Connection refused");
    succeeds("KMINT_REMOTE=redis://127.0.0.1:%d kmint pack m.json --target h100 -o a.pack", port);
    close(silent);
}

Test(cache_remote, warm_fails_when_it_has_evicted_what_it_took, .init = km_enter_scratch,
     .fini = km_leave_scratch) {
    start_server();
    tell_server("ACL SETUSER writer on >pen ~kmint:* +hvals +hset");
    km_write_tiny_manifest("m.json", 3);
    /* A full pipe holds the parent back until the server has dropped all three. */
    const km_run *run =
        km_shell("mkfifo progress; exec 3<>progress; dd if=/dev/zero of=progress oflag=nonblock 2>/dev/null\n"
                 "KMINT_REMOTE=redis://writer:pen@127.0.0.1:%d kmint warm m.json --target h100 --json "
                 "2>progress 3<&- &\n"
                 "redis() { REDISCLI_AUTH='%s' redis-cli -h 127.0.0.1 -p %d \"$@\"; }\n"
                 "until [ \"$(redis DBSIZE)\" = 3 ]; do sleep 0.05; done; redis FLUSHALL >&2\n"
                 "exec 4<progress 3<&-; tr -d '\\0' <&4 >&2; wait $!",
                 port, PASSWORD, port);
    km_assert_contains(km_exited(run, 1)->err, "3 of 3 kernels are not on the remote");
    stop_server();
}

Test(cache_remote, a_dead_server_costs_one_line) {
    const int silent = bind_free_port(); /* ours, but not listening */
    km_jit *jit = open_node("node");
    KM_ASSERT_FROM(km_fetch_tiny(jit, 0), KM_FROM_COMPILER);
    KM_ASSERT_FROM(km_warm_tiny(jit, 1), KM_FROM_COMPILER);
    km_assert_one_warning("Connection refused");
    km_jit_close(jit);
    close(silent);
}

Test(cache_remote, a_server_that_hangs_up_raises_no_signal) {
    const int listener = bind_free_port();
    cr_assert_eq(listen(listener, 1), 0);
    if (km_fork_child() == 0)
        _exit(close(accept(listener, NULL, NULL)));
    km_jit *jit = km_jit_of(node_settings("node", "", ""));
    const km_record record = km_made_up_record(0, 16 << 20);
    cr_assert_eq(km_remote_put(jit->remote, &record), KM_UNAVAILABLE);
    km_jit_close(jit);
}

/* Opening only reads the URL: nothing here connects. */
Test(cache_remote, urls_are_read_or_refused_without_showing_them) {
    const char *good[][2] = {{"redis://cache.example", "cache.example:6379"},
                             {"REDIS://user:a@b@cache.example:7000/", "cache.example:7000"},
                             {"redis://[::1]:7000/2", "::1:7000"}};
    km_remote *remote;
    for (size_t i = 0; i < KM_COUNT(good); i++) {
        KM_ASSERT_OK(km_remote_open(good[i][0], 1, 1, &remote));
        cr_assert_str_eq(km_remote_name(remote), good[i][1]);
        km_remote_close(remote);
    }
    const char *bad[] = {"cache.example:6379",
                         "redis://",
                         "redis://user:hunter2",
                         "redis://:hunter2@cache.example:70000",
                         "redis://[::1",
                         "redis://:hunter2@cache.example/first",
                         "redis://cache.example?password=hunter2",
                         "http://:hunter2@cache.example"};
    for (size_t i = 0; i < KM_COUNT(bad); i++) {
        KM_ASSERT_FAILS(km_remote_open(bad[i], 1, 1, &remote), KMINT_ERROR_INVALID, "must read redis://");
        cr_assert_null(strstr(kmint_last_error(), "hunter2"));
    }
    KM_ASSERT_FAILS(km_remote_open("rediss://:hunter2@cache.example", 1, 1, &remote), KMINT_ERROR_UNSUPPORTED,
                    "TLS");
    cr_assert_null(strstr(kmint_last_error(), "hunter2"));
}
