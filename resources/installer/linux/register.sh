#!/bin/sh
# For this user: puts Stagecoach in the applications menu, offers it for .onnx files and
# stagecoach:// links, and links its command into ~/.local/bin. --remove undoes that.
set -eu
root=$(dirname "$(readlink -f "$0")")
data=${XDG_DATA_HOME:-$HOME/.local/share}
entry=$data/applications/stagecoach.desktop
types=$data/mime/packages/stagecoach.xml
command=$HOME/.local/bin/stagecoach

register() {
  case $root in *[\"\`\$\\%]*)
    echo "A menu entry can't name $root. Move it to a path without \" \` \$ \\ or %." >&2
    exit 1
    ;;
  esac
  if [ -e "$command" ] && [ ! -L "$command" ]; then
    echo "$command is another program. Move it away, and try again." >&2
    exit 1
  fi
  mkdir -p "$(dirname "$entry")" "$(dirname "$types")" "$(dirname "$command")"
  ln -sfn "$root/bin/stagecoach" "$command"
  cat >"$entry" <<END
[Desktop Entry]
Type=Application
Name=Stagecoach
Comment=Run ONNX models on this PC or across a network of PCs
Exec="$root/stagecoach" -- %U
Icon=$root/resources/app/resources/icon.png
Categories=Utility;
MimeType=application/x-onnx;x-scheme-handler/stagecoach;
END
  cat >"$types" <<END
<?xml version="1.0" encoding="UTF-8"?>
<mime-info xmlns="http://www.freedesktop.org/standards/shared-mime-info">
  <mime-type type="application/x-onnx">
    <comment>ONNX model</comment>
    <glob pattern="*.onnx"/>
  </mime-type>
</mime-info>
END
}

remove() {
  rm -f "$entry" "$types" "${XDG_CONFIG_HOME:-$HOME/.config}/autostart/stagecoach.desktop"
  if [ "$(readlink "$command")" = "$root/bin/stagecoach" ]; then rm "$command"; fi
}

case ${1:-} in
'') register ;;
--remove) remove ;;
*)
  echo "Usage: $0 [--remove]" >&2
  exit 1
  ;;
esac

# A system without these tools has no such caches.
update-mime-database "$data/mime" 2>/dev/null || true
update-desktop-database "$data/applications" 2>/dev/null || true
