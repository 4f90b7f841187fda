#include <pthread.h>

#include "os/os.h"

// All sleepers share one condition. They are few, and each rechecks its own word.
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;

void bq_os_prefer_huge_pages(void *memory, size_t bytes) { (void)memory, (void)bytes; }

void bq_os_wait(_Atomic uint32_t *word, uint32_t value) {
    pthread_mutex_lock(&lock);
    if (*word == value) pthread_cond_wait(&changed, &lock);
    pthread_mutex_unlock(&lock);
}

void bq_os_wake_all(_Atomic uint32_t *word) {
    (void)word;
    pthread_mutex_lock(&lock);
    pthread_cond_broadcast(&changed);
    pthread_mutex_unlock(&lock);
}
