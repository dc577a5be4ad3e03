/* Recording the problems that calls use, for `kmint plan --seen`.
 *
 * A call that loads its plan records it on the spot. A call that finds a preloaded plan may do no I/O, so it
 * only marks the plan. Servers usually end by a signal, so a thread collects the marks as they go. */
#include "base/thread.h"
#include "runtime/context.h"

#include <time.h>
#include <unistd.h>

void km_plan_record(kmint_context *context, km_plan *plan) {
    km_plan_use used = KM_PLAN_USED;
    if (atomic_load(&plan->use) != used ||
        !atomic_compare_exchange_strong(&plan->use, &used, KM_PLAN_RECORDED))
        return;
    const km_problem entry = plan->op->entry_of(&plan->problem);
    km_buffer text = {0};
    km_problem_print(&entry, &text);
    if (!text.failed)
        km_jit_note_seen(context->jit, text.data);
    km_buffer_free(&text);
}

static void record_item(km_table_item *item, void *context) {
    km_plan_record(context, (km_plan *)item);
}

void km_record_seen(kmint_context *context) {
    km_table_each(&context->plans, record_item, context);
}

static void *record_every_second(void *argument) {
    kmint_context *context = argument;
    for (;;) {
        struct timespec deadline;
        clock_gettime(CLOCK_REALTIME, &deadline);
        deadline.tv_sec++;
        if (sem_timedwait(&context->recorder.stop, &deadline) == 0)
            return NULL;
        km_record_seen(context);
        km_jit_flush(context->jit);
    }
}

void km_recorder_start(kmint_context *context) {
    km_recorder *recorder = &context->recorder;
    pid_t none = 0;
    if (recorder->process || !atomic_compare_exchange_strong(&recorder->process, &none, getpid()))
        return;
    sem_init(&recorder->stop, 0, 0);
    if (!km_thread_start(&recorder->thread, "kmint-record", record_every_second, context))
        recorder->process = 0;
}

void km_recorder_finish(kmint_context *context) {
    km_recorder *recorder = &context->recorder;
    if (recorder->process == getpid()) {
        sem_post(&recorder->stop);
        pthread_join(recorder->thread, NULL);
    }
    km_record_seen(context);
}
