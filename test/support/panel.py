"""A Linux desktop's panel, on the bus that DBUS_SESSION_BUS_ADDRESS names: a tray and notifications.

Each line of input is the label of a menu item to click, or is empty. Each is answered with a line
of JSON that says what the panel then shows.
"""

import json
import sys

from gi.repository import Gio, GLib

INTERFACES = Gio.DBusNodeInfo.new_for_xml("""<node>
  <interface name="org.kde.StatusNotifierWatcher">
    <method name="RegisterStatusNotifierItem"><arg type="s"/></method>
    <property name="IsStatusNotifierHostRegistered" type="b" access="read"/>
  </interface>
  <interface name="org.freedesktop.Notifications">
    <method name="GetCapabilities"><arg type="as" direction="out"/></method>
    <method name="GetServerInformation">
      <arg type="s" direction="out"/><arg type="s" direction="out"/>
      <arg type="s" direction="out"/><arg type="s" direction="out"/>
    </method>
    <method name="Notify">
      <arg type="s"/><arg type="u"/><arg type="s"/><arg type="s"/><arg type="s"/>
      <arg type="as"/><arg type="a{sv}"/><arg type="i"/><arg type="u" direction="out"/>
    </method>
  </interface>
</node>""").interfaces
PATHS = ["/StatusNotifierWatcher", "/org/freedesktop/Notifications"]

bus = Gio.bus_get_sync(Gio.BusType.SESSION)
item = {}
notifications = []


def call(name, path, interface, method, signature, *values):
    parameters = GLib.Variant(signature, values)
    return bus.call_sync(name, path, interface, method, parameters, None, 0, 10000).unpack()


def answer(_bus, sender, _path, _interface, method, parameters, invocation):
    reply = None
    if method == "RegisterStatusNotifierItem":
        _, slash, path = parameters[0].partition("/")
        item.update(name=sender, path=slash + path or "/StatusNotifierItem")
    elif method == "GetCapabilities":
        reply = GLib.Variant("(as)", (["body"],))
    elif method == "GetServerInformation":
        reply = GLib.Variant("(ssss)", ("panel", "", "1", "1.2"))
    else:
        notifications.append(parameters[3])
        reply = GLib.Variant("(u)", (len(notifications),))
    invocation.return_value(reply)


def read_tray(clicked):
    name = item["name"]
    (shown,) = call(name, item["path"], "org.freedesktop.DBus.Properties", "GetAll", "(s)",
                    "org.kde.StatusNotifierItem")
    menu = (name, shown["Menu"], "com.canonical.dbusmenu")
    _, (_, _, entries) = call(*menu, "GetLayout", "(iias)", 0, -1, [])
    labelled = [(number, entry) for number, entry, _ in entries if "label" in entry]
    for number, entry in labelled:
        if entry["label"] == clicked:
            call(*menu, "Event", "(isvu)", number, "clicked", GLib.Variant("i", 0), 0)
    return {
        "tooltip": shown["ToolTip"][2],
        "icon": hash(str([shown.get("IconPixmap"), shown.get("IconName")])),
        "lines": [entry["label"] for _, entry in labelled if not entry.get("enabled", True)],
        "actions": [entry["label"] for _, entry in labelled if entry.get("enabled", True)],
    }


def on_input(*_):
    line = sys.stdin.readline()
    if not line:
        loop.quit()
        return False
    try:
        tray = read_tray(line.strip())
    except (KeyError, GLib.Error):
        tray = None
    print(json.dumps({"tray": tray, "notifications": notifications}), flush=True)
    return True


for interface, path in zip(INTERFACES, PATHS):
    bus.register_object(path, interface, answer, lambda *_: GLib.Variant("b", True), None)
    call("org.freedesktop.DBus", "/", "org.freedesktop.DBus", "RequestName", "(su)", interface.name, 0)
GLib.io_add_watch(sys.stdin.fileno(), GLib.PRIORITY_DEFAULT, GLib.IO_IN | GLib.IO_HUP, on_input)
loop = GLib.MainLoop()
loop.run()
