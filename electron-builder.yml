# Read by scripts/package.ts, which adds node_modules, Node, the kernels and the licences: see docs/packaging.md.
appId: app.stagecoach.desktop
productName: Stagecoach
directories:
  output: release
  buildResources: resources/installer
files:
  - dist/**
  - '!dist/.built'
  - resources/**
  - '!resources/installer'
  # scripts/package/layout.ts adds the target's own library.
  - '!resources/kernels/*.{so,dll}'
  - LICENSE
# Workers run on plain Node, which can't read inside an archive.
asar: false
artifactBuildStarted: scripts/package/refuse-stand-in.js
publish: null

electronFuses:
  runAsNode: false
  enableNodeOptionsEnvironmentVariable: false
  enableNodeCliInspectArguments: false
  grantFileProtocolExtraPrivileges: false
  # The window has no cookies, and on Linux this would ask for the keyring's password.
  enableCookieEncryption: false
  # Both need an archive.
  enableEmbeddedAsarIntegrityValidation: false
  onlyLoadAppFromAsar: false

win:
  icon: resources/installer/icon.ico
  target:
    - { target: nsis, arch: [x64, arm64] }
    - { target: zip, arch: [x64, arm64] }
  artifactName: ${productName}-${version}-windows-${arch}.${ext}
  extraFiles:
    - { from: resources/installer/windows, to: . }
nsis:
  artifactName: ${productName}-${version}-windows-${arch}-setup.${ext}
  include: resources/installer/installer.nsh
  oneClick: true
  perMachine: false
  buildUniversalInstaller: false
  uninstallDisplayName: ${productName}
  # These two serve electron-updater alone.
  packElevateHelper: false
  differentialPackage: false
  # installer.nsh asks about the home folder, which holds the owner's models and keys.
  deleteAppDataOnUninstall: false

linux:
  icon: resources/icon.png
  target: dir
  executableName: stagecoach
  category: Utility
  extraFiles:
    - { from: resources/installer/linux, to: . }
