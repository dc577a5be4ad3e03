/* A stand-in for the HIP runtime, with two devices. It checks and records loads and launches, and runs
 * nothing. */
#pragma once

typedef struct km_fake_hip {
    const char *architecture; /* of both devices */
    int device;               /* the current one */
    int capture_mode;
    int loaded, launches;
    unsigned grid[3], block[3], shared_bytes; /* of the latest launch */
    void *stream;
} km_fake_hip;
