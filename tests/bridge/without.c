/* Runs a program as it would run on a system that lacks something.
 *
 *   without asynchronous|direct PROGRAM...
 */
#define _GNU_SOURCE

#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define UNLESS(test, value, skipped) BPF_JUMP(BPF_JMP | test | BPF_K, value, 0, skipped)
#define ANSWER(action) BPF_STMT(BPF_RET | BPF_K, action)

int main(int argc, char **argv) {
    struct sock_filter asynchronous[] = {
        LOAD(nr), UNLESS(BPF_JEQ, SYS_io_setup, 1), ANSWER(SECCOMP_RET_ERRNO | ENOSYS), ANSWER(SECCOMP_RET_ALLOW),
    };
    struct sock_filter direct[] = {
        LOAD(nr), UNLESS(BPF_JEQ, SYS_openat, 3), LOAD(args[2]), UNLESS(BPF_JSET, O_DIRECT, 1),
        ANSWER(SECCOMP_RET_ERRNO | EINVAL), ANSWER(SECCOMP_RET_ALLOW),
    };
    if (argc < 3) return 1;
    const struct sock_fprog filter = strcmp(argv[1], "direct") ? (struct sock_fprog){4, asynchronous}
                                                               : (struct sock_fprog){6, direct};
    if (!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter))
        execvp(argv[2], argv + 2);
    perror("without");
    return 1;
}
