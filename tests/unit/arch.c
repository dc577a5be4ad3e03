#include "backend/arch.h"

#include "jit/unit.h"
#include "ops/gemm/gemm.h"
#include "support/test.h"

#include <stdlib.h>

static const km_arch *find(const char *target) {
    const km_arch *arch;
    KM_ASSERT_OK(km_arch_find(target, &arch));
    return arch;
}

Test(arch, cards_name_their_architecture_in_any_case) {
    static const char *const names[][2] = {{"H200", "sm_90a"},  {"sm_90", "sm_90a"}, {"a100", "sm_80"},
                                           {"L40S", "sm_89"},   {"b200", "sm_100"},  {"MI300X", "gfx942"},
                                           {"GFX90A", "gfx90a"}};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        cr_expect_str_eq(find(names[i][0])->name, names[i][1]);
    for (size_t i = 0; km_arch_at(i); i++)
        cr_expect_eq(find(km_arch_at(i)->name), km_arch_at(i));
}

Test(arch, names_are_taken_as_people_and_tools_spell_them) {
    static const char *const names[][2] = {{"sm90", "sm_90a"},
                                           {"SM-90A", "sm_90a"},
                                           {"9.0", "sm_90a"},
                                           {"90", "sm_90a"},
                                           {"9.0a", "sm_90a"},
                                           {"compute_90", "sm_90a"},
                                           {"8.6+PTX", "sm_86"},
                                           {"10.0", "sm_100"},
                                           {"sm_103a", "sm_100"},
                                           {"sm_100f", "sm_100"},
                                           {"sm_121a", "sm_120"},
                                           {" a100 ", "sm_80"},
                                           {"H100 SXM", "sm_90a"},
                                           {"NVIDIA H100 80GB HBM3", "sm_90a"},
                                           {"NVIDIA-H100-80GB-HBM3", "sm_90a"},
                                           {"NVIDIA H20-3e", "sm_90a"},
                                           {"NVIDIA A100-SXM4-80GB MIG 1g.10gb", "sm_80"},
                                           {"NVIDIA A10G", "sm_86"},
                                           {"NVIDIA RTX A6000", "sm_86"},
                                           {"NVIDIA GeForce RTX 4090", "sm_89"},
                                           {"NVIDIA RTX 6000 Ada Generation", "sm_89"},
                                           {"NVIDIA RTX PRO 6000 Blackwell Server Edition", "sm_120"},
                                           {"AMD Instinct MI300X VF", "gfx942"},
                                           {"AMD Instinct MI250X/MI250", "gfx90a"},
                                           {"gfx942:sramecc+:xnack-", "gfx942"}};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        cr_expect_str_eq(find(names[i][0])->name, names[i][1], "%s", names[i][0]);
}

Test(arch, a_name_is_never_taken_for_another_card) {
    static const char *const names[] = {
        "h100 a100", "h100 v100", "sm_90 sm_75",     "8.0;9.0", "sm_87",          "10.1",   "sm_900", "h1000",
        "a1",        "Tesla T4",  "Quadro RTX 6000", "gfx1100", "gfx942 gfx1100", "NVIDIA", "9"};
    const km_arch *arch;
    for (size_t i = 0; i < sizeof names / sizeof *names; i++)
        cr_expect_eq(km_arch_find(names[i], &arch), KMINT_ERROR_INVALID, "%s", names[i]);
}

Test(arch, an_unknown_name_gets_the_list) {
    const km_arch *arch;
    KM_ASSERT_FAILS(km_arch_find("v100", &arch), KMINT_ERROR_INVALID,
                    "\"v100\"; it must be one of sm_80 (a100, ");
    KM_ASSERT_FAILS(km_arch_find("", &arch), KMINT_ERROR_INVALID, "gfx950 (mi350x, mi355x)");
}

Test(arch, a_device_gets_the_newest_code_that_it_can_run) {
    static const int versions[][3] = {{8, 0, 80}, {8, 6, 86},   {8, 9, 89},
                                      {9, 0, 90}, {10, 3, 100}, {12, 1, 120}};
    const km_arch *arch;
    for (size_t i = 0; i < sizeof versions / sizeof *versions; i++) {
        KM_ASSERT_OK(km_arch_of_capability(versions[i][0], versions[i][1], &arch));
        cr_expect_eq(arch->version, versions[i][2]);
    }
    KM_ASSERT_FAILS(km_arch_of_capability(7, 5, &arch), KMINT_ERROR_UNSUPPORTED, "capability 7.5");
    KM_ASSERT_FAILS(km_arch_of_capability(8, 7, &arch), KMINT_ERROR_UNSUPPORTED, "capability 8.7");
    KM_ASSERT_FAILS(km_arch_of_capability(9, 1, &arch), KMINT_ERROR_UNSUPPORTED, "capability 9.1");
    KM_ASSERT_FAILS(km_arch_of_capability(10, 1, &arch), KMINT_ERROR_UNSUPPORTED, "capability 10.1");
    KM_ASSERT_FAILS(km_arch_of_capability(11, 0, &arch), KMINT_ERROR_UNSUPPORTED, "capability 11.0");
}

/* FP32 has the same template with and without the switch. */
static km_key f32_key(void) {
    const km_problem problem = km_gemm_problem(&(km_gemm_shape){
        .batch = 1, .m = 1, .n = 64, .k = 64, .a = KMINT_F32, .b = KMINT_F32, .out = KMINT_F32});
    km_recipe recipe = {0};
    km_unit unit;
    KM_ASSERT_OK(km_op_gemm.choose(&problem, find("h100"), &recipe));
    KM_ASSERT_OK(km_unit_from_recipe(&recipe, find("h100"), &unit));
    const km_key key = km_unit_key(&unit);
    km_unit_free(&unit);
    return key;
}

Test(arch, the_test_switch_takes_away_wgmma_and_clusters_and_changes_keys) {
    unsetenv("KMINT_TEST_PORTABLE");
    const km_key real = f32_key();
    cr_expect(find("h100")->matrix_unit == KM_WGMMA && find("h100")->clusters);
    setenv("KMINT_TEST_PORTABLE", "1", 1);
    const km_key forced = f32_key();
    cr_expect(find("h100")->matrix_unit == KM_MMA_SYNC && !find("h100")->clusters);
    cr_expect_arr_neq(real.bytes, forced.bytes, sizeof real.bytes);
}
