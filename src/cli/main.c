/* The kmint program: finds the command, parses its options and runs it. */
#include "base/error.h"
#include "cli/command.h"
#include "cli/places.h"

#include <errno.h>
#include <string.h>

enum { EXIT_OK = 0, EXIT_FAILED = 1, EXIT_USAGE = 2 };

static const km_command *const commands[] = {
    &km_command_warm,
    &km_command_check,
    &km_command_plan,
    &km_command_pack,
    &km_command_ls,
    &km_command_show,
    &km_command_stats,
    &km_command_verify,
    &km_command_prune,
    &km_command_doctor,
    NULL,
};

static void print_usage(FILE *stream) {
    fprintf(stream, "usage: kmint COMMAND [OPTION]...\n\n"
                    "Compiles GPU kernels ahead of their first call, and looks after their cache.\n\n");
    for (const km_command *const *command = commands; *command; command++)
        fprintf(stream, "  %-8s%s\n", (*command)->name, (*command)->summary);
    fprintf(stream,
            "\n`kmint COMMAND --help` lists a command's options; `kmint --version` gives the version.\n"
            "Exit status: 0 success; 1 a miss, damage or failed work; 2 bad usage or bad input.\n");
}

static int exit_status(kmint_status status) {
    if (status == KMINT_OK)
        return EXIT_OK;
    fflush(stdout); /* so that in a log of both streams, the failure follows the report */
    km_print_line(stderr, "kmint: %s", kmint_last_error());
    return status == KMINT_ERROR_INVALID || status == KMINT_ERROR_UNSUPPORTED ? EXIT_USAGE : EXIT_FAILED;
}

static kmint_status run_command(const km_command *command, int argc, char **argv) {
    km_args args;
    bool wants_help = false;
    const kmint_status status = km_args_parse(command, argc, argv, &args, &wants_help);
    if (status == KMINT_OK && wants_help) {
        km_command_print_help(command);
        return KMINT_OK;
    }
    if (command->prepare)
        command->prepare(&args);
    if (status != KMINT_OK)
        return km_fail(status, "%s: %s", command->name, kmint_last_error());
    KM_TRY(km_refuse_network_cache(command->cache_role, &args));
    return command->run ? command->run(&args) : km_inspect(&args, command->first_pack, command->inspect);
}

static int run(int argc, char **argv) {
    if (argc < 2) {
        print_usage(stderr);
        return EXIT_USAGE;
    }
    if (strcmp(argv[1], "--help") == 0 || strcmp(argv[1], "-h") == 0 || strcmp(argv[1], "help") == 0) {
        print_usage(stdout);
        return EXIT_OK;
    }
    if (strcmp(argv[1], "--version") == 0) {
        printf("kmint %s\n", kmint_version());
        return EXIT_OK;
    }
    for (const km_command *const *command = commands; *command; command++)
        if (strcmp(argv[1], (*command)->name) == 0)
            return exit_status(run_command(*command, argc - 1, argv + 1));
    return exit_status(
        km_fail(KMINT_ERROR_INVALID, "there is no command \"%s\"; `kmint --help` lists them", argv[1]));
}

int main(int argc, char **argv) {
    const int status = run(argc, argv);
    /* A manifest or report that was cut short must not pass for a whole one. */
    if (fflush(stdout) != 0 || ferror(stdout)) {
        fprintf(stderr, "kmint: cannot write to standard output: %s\n", strerror(errno));
        return EXIT_FAILED;
    }
    return status;
}
