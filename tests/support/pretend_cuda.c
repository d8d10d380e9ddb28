/* Lets autograd believe in a CUDA device that has no context. pretend_cuda.py preloads it. */

signed char pretend_devices = 0;

/* c10::cuda::device_count() */
signed char _ZN3c104cuda12device_countEv(void) { return pretend_devices; }

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
    *flags = *active = 0;
    return 0;
}
