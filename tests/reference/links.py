"""One person under several ids: whose a device's rows are, and what a login brings along."""

import re
from dataclasses import replace

DAY = 86_400_000


def device_name(anonymous_id):
    is_number = anonymous_id and re.fullmatch(r"-?\d+", anonymous_id)
    return f"anonymous:{anonymous_id}" if is_number else anonymous_id


def give_owners(rows, links):
    """A row with only a device is its last user's before then, or else the device's own."""
    for row in rows:
        if row.device and row.user_id is None:
            earlier = [(time, user) for of, time, user in links if of == row.device]
            earlier = [link for link in earlier if link[0] < row.time]
            row.user_id = max(earlier)[1] if earlier else row.device


def logins_of(links):
    """The time and the user of each device's first link."""
    logins = {}
    for device, time, user in sorted(links):
        if device not in logins or logins[device][0] == time:
            logins[device] = time, user
    return logins


def adopted_units(units, logins):
    """Each user's copies of what a device did in the day before its login."""
    for unit in units:
        device = unit.first.user_id
        time, user = logins.get(device, (None, device))
        if user != device and 0 <= time - unit.first.time <= DAY:
            yield replace(unit, known=max(unit.known, time), adopter=user, login=time)
