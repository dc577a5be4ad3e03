#include "ops/op.h"

kmint_status km_expand_as_is(const km_problem *entry, km_problem_visitor visit, void *user) {
    return visit(entry, user);
}

km_problem km_entry_as_is(const km_problem *problem) {
    return *problem;
}
