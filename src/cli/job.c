#include "cli/job.h"

#include "base/error.h"
#include "base/util.h"
#include "cli/output.h"
#include "jit/packs.h"
#include "manifest/manifest.h"

#include <stdlib.h>
#include <string.h>

bool km_runs_fnuz(const km_arch *arch) {
    return arch && strcmp(arch->name, "gfx942") == 0;
}

kmint_status km_read_models(const km_args *args, bool fnuz, km_workload *workload, km_buffer *notes) {
    km_model_options options = args->model;
    options.fnuz = fnuz;

    for (size_t i = 0; i < args->models.count; i++)
        KM_TRY(km_model_read(args->models.at[i], &options, workload, notes));
    return km_buffer_status(notes);
}

void km_print_notes(const km_buffer *notes) {
    for (const char *line = km_buffer_text(notes); *line; line = strchr(line, '\n') + 1)
        km_print_line(stderr, "kmint: %.*s", (int)strcspn(line, "\n"), line);
}

static kmint_status find_targets(const km_args *args, km_job *job) {
    memcpy((void *)job->targets, (const void *)args->targets, sizeof job->targets);
    job->target_count = args->target_count;
    if (job->target_count > 0)
        return KMINT_OK;
    const km_driver *driver = NULL;
    km_device device;
    if (km_driver_find(&driver) != KMINT_OK || driver->describe(&device) != KMINT_OK)
        return km_fail(KMINT_ERROR_INVALID, "with no usable GPU, name a target, as in --target h100 (%s)",
                       kmint_last_error());
    job->targets[job->target_count++] = device.arch;
    job->driver_version = device.driver_version;
    return KMINT_OK;
}

static kmint_status read_manifests(const km_args *args, km_job *job) {
    job->workloads = calloc(args->operand_count + 1, sizeof *job->workloads);
    if (!job->workloads)
        return km_out_of_memory();
    job->workload_count = args->operand_count;
    size_t problems = 0;
    for (size_t i = 0; i < args->operand_count; i++) {
        KM_TRY(km_manifest_read(args->operands[i], &job->workloads[i]));
        problems += job->workloads[i].known.count;
        KM_TRY(km_check_problem_count(problems));
    }
    return KMINT_OK;
}

/* Lists the kernels of every manifest and model for one architecture. */
static kmint_status add_target(const km_args *args, const km_arch *arch, km_job *job) {
    for (size_t i = 0; i < job->workload_count; i++) {
        const kmint_status status = km_kernel_list_add(&job->list, &job->workloads[i], arch);
        if (status != KMINT_OK)
            return km_fail(status, "%s: %s", args->operands[i], kmint_last_error());
    }
    const bool fnuz = km_runs_fnuz(arch);
    if (job->models[fnuz].entry_count == 0)
        KM_TRY(km_read_models(args, fnuz, &job->models[fnuz], &job->notes));
    return km_kernel_list_add(&job->list, &job->models[fnuz], arch);
}

kmint_status km_job_open(const km_args *args, km_job *job) {
    *job = (km_job){0};
    if (args->operand_count == 0 && args->models.count == 0)
        return km_fail(KMINT_ERROR_INVALID, "there is no input; give a manifest, or --model CONFIG");
    KM_TRY(read_manifests(args, job));
    KM_TRY(find_targets(args, job));
    for (size_t i = 0; i < job->target_count; i++)
        KM_TRY(add_target(args, job->targets[i], job));
    km_print_notes(&job->notes);
    return KMINT_OK;
}

void km_job_free(km_job *job) {
    km_kernel_list_free(&job->list);
    for (size_t i = 0; i < job->workload_count; i++)
        km_workload_free(&job->workloads[i]);
    free(job->workloads);
    km_workload_free(&job->models[0]);
    km_workload_free(&job->models[1]);
    km_buffer_free(&job->notes);
    *job = (km_job){0};
}

void km_job_print_size(const km_job *job, km_buffer *text) {
    km_buffer_printf(text, "%zu kernel%s for ", job->list.count, km_plural(job->list.count));
    for (size_t i = 0; i < job->target_count; i++)
        km_buffer_printf(text, "%s%s", i ? ", " : "", job->targets[i]->name);
}

void km_describe_oldest_drivers(const km_code_versions *versions, km_buffer *text, json_object *report) {
    static const char *const platforms[] = {[KM_NVIDIA] = "cuda", [KM_AMD] = "rocm"};
    json_object *oldest = km_put_object(report, "oldest_driver");
    for (km_vendor vendor = 0; vendor < KM_COUNT(platforms); vendor++) {
        const int version = versions->newest[vendor];
        if (version == 0)
            continue;
        km_buffer_printf(text, "%s%s", json_object_object_length(oldest) ? ", and " : "; the code needs ",
                         km_oldest_driver(vendor, version).text);
        km_put_count(oldest, platforms[vendor], (uint64_t)version / 1000);
    }
}

void km_job_describe(const km_job *job, json_object *report) {
    json_object *targets = km_put_array(report, "targets");
    for (size_t i = 0; i < job->target_count; i++)
        km_put_text(targets, NULL, job->targets[i]->name);
    json_object *notes = km_put_array(report, "notes");
    for (const char *line = km_buffer_text(&job->notes); *line; line = strchr(line, '\n') + 1) {
        char *note = strndup(line, strcspn(line, "\n"));
        km_put_text(notes, NULL, note);
        free(note);
    }
    km_put_count(report, "kernels", job->list.count);
}
