"""The `user` setting: finding the account, and becoming it for good."""

import grp
import os
import pwd
from typing import NamedTuple


class Account(NamedTuple):
    """A user and its groups, with the variables that a login would set."""

    uid: int
    gid: int
    groups: list[int]
    variables: dict[str, str]


def look_up(spec: str) -> Account:
    user, _, group = spec.partition(":")
    if any(each.isdecimal() and int(each[:11]) >= 2**32 - 1 for each in (user, group)):
        raise ValueError("has a number that is too large")
    try:
        gid = None if not group else int(group) if group.isdecimal() else grp.getgrnam(group).gr_gid
    except KeyError:
        raise ValueError("names a group that does not exist") from None
    try:
        entry = pwd.getpwuid(int(user)) if user.isdecimal() else pwd.getpwnam(user)
    except KeyError:
        if not user.isdecimal():
            raise ValueError("names a user that does not exist") from None
        # Containers often run a bare number that has no entry.
        gid = int(user) if gid is None else gid
        return Account(int(user), gid, [gid], {"HOME": "/"})
    gid = entry.pw_gid if gid is None else gid
    variables = {"HOME": entry.pw_dir, "USER": entry.pw_name, "LOGNAME": entry.pw_name}
    return Account(entry.pw_uid, gid, os.getgrouplist(entry.pw_name, gid), variables)


def become(account: Account) -> None:
    if os.geteuid() == 0 or (os.geteuid(), os.getegid()) != (account.uid, account.gid):
        os.setgroups(account.groups)
        os.setgid(account.gid)
        os.setuid(account.uid)
