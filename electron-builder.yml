appId: app.stagecoach.desktop
productName: Stagecoach
icon: resources/icon.png
directories:
  output: release
  buildResources: resources
files:
  - dist/**
  - resources/icon.png
  - resources/catalogue.json
  - resources/sample/**
  - LICENSE
# Workers run on plain Node, which can't read inside an archive.
asar: false
# Every addon is prebuilt for Node-API, so one file serves both Electron and Node.
npmRebuild: false
afterPack: scripts/pack-node.js
publish: null

win:
  target: [nsis, zip]
  artifactName: ${productName}-${version}-windows-${arch}.${ext}
nsis:
  oneClick: true
  perMachine: false
  # The home folder holds the owner's models and keys.
  deleteAppDataOnUninstall: false

linux:
  target: dir
  category: Utility
