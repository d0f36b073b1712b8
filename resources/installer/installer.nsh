# What Stagecoach adds to electron-builder's installer. All of it is for the current user.
!include FileFunc.nsh
!include LogicLib.nsh
!include x64.nsh

!define HOME_FOLDER "$LOCALAPPDATA\Stagecoach"
!define CLASSES "Software\Classes"
!define MODEL_CLASS "Stagecoach.Model"
!define CURRENT_VERSION "Software\Microsoft\Windows\CurrentVersion"

# Runs src/main/programs/setup on the installed Node, and leaves its exit code in $R0.
!macro runSetup STEP
  nsExec::Exec '"$INSTDIR\resources\node\node.exe" "$INSTDIR\resources\app\dist\main\programs\setup\main.js" ${STEP}'
  Pop $R0
!macroend

!macro refuse REASON
  MessageBox MB_OK|MB_ICONSTOP "${REASON}" /SD IDOK
  SetErrorLevel 2
  Quit
!macroend

# After "--", no text in a link or a file's name can be one of Chromium's flags.
!macro registerClass CLASS DESCRIPTION
  WriteRegStr HKCU "${CLASSES}\${CLASS}" "" "${DESCRIPTION}"
  WriteRegStr HKCU "${CLASSES}\${CLASS}\DefaultIcon" "" '"$INSTDIR\${APP_EXECUTABLE_FILENAME}",0'
  WriteRegStr HKCU "${CLASSES}\${CLASS}\shell\open\command" "" '"$INSTDIR\${APP_EXECUTABLE_FILENAME}" -- "%1"'
!macroend

!macro customInit
  !ifndef APP_64
    ${IfNot} ${IsNativeARM64}
      !insertmacro refuse "This installer is for PCs with an Arm processor. Use the x64 one on this PC."
    ${EndIf}
  !else
    # Windows would emulate it: slowly, and without the NPU.
    ${If} ${IsNativeARM64}
      !insertmacro refuse "This PC has an Arm processor, and this installer is for x64.$\n$\nUse Stagecoach-${VERSION}-windows-arm64-setup.exe, which is faster here and can use the NPU."
    ${EndIf}
  !endif
  # An upgrade empties the program's folder.
  ${If} $INSTDIR == "${HOME_FOLDER}"
  ${OrIf} ${FileExists} "$INSTDIR\home.json"
    !insertmacro refuse "$INSTDIR is where Stagecoach keeps your models. Install it in another folder."
  ${EndIf}
!macroend

# electron-builder's own check needs PowerShell to see workers, and ends the app without warning it.
# Exit code 3 means that something runs. A broken installation gives another, and can be replaced.
!macro customCheckAppRunning
  !insertmacro runSetup find-running
  ${If} $R0 == 3
    ${If} ${Cmd} `MessageBox MB_OKCANCEL|MB_ICONEXCLAMATION "$(appRunning)" /SD IDOK IDCANCEL`
      Quit
    ${EndIf}
    !insertmacro runSetup stop-running
    ${If} $R0 == 3
      !insertmacro refuse "Stagecoach is running and could not be closed. Close it, and try again."
    ${EndIf}
  ${EndIf}
!macroend

!macro customInstall
  !insertmacro registerClass "stagecoach" "URL:Stagecoach invite"
  WriteRegStr HKCU "${CLASSES}\stagecoach" "URL Protocol" ""
  # An entry under "Open with". electron-builder's fileAssociations would take over the default.
  !insertmacro registerClass "${MODEL_CLASS}" "ONNX model"
  WriteRegStr HKCU "${CLASSES}\.onnx\OpenWithProgids" "${MODEL_CLASS}" ""
  # SHCNE_ASSOCCHANGED
  System::Call 'shell32::SHChangeNotify(i 0x08000000, i 0, p 0, p 0)'

  !insertmacro runSetup add-to-path
  ${If} $R0 != 0
    MessageBox MB_OK|MB_ICONEXCLAMATION "Stagecoach is installed, but its command is not on your PATH. To use it in a terminal, add $INSTDIR\bin there." /SD IDOK
  ${EndIf}

  # electron-builder leaves a copy of the installer for an updater that we don't have.
  Delete "$LOCALAPPDATA\${APP_INSTALLER_STORE_FILE}"
  ${GetParent} "$LOCALAPPDATA\${APP_INSTALLER_STORE_FILE}" $R0
  RMDir $R0
!macroend

!macro offerToDeleteHome
  # By now electron-builder has made even an attended uninstaller silent, so its flags must tell.
  ${GetParameters} $R0
  ClearErrors
  ${GetOptions} $R0 "/S" $R1
  ${If} ${Errors}
  ${AndIf} ${FileExists} "${HOME_FOLDER}\*.*"
  ${AndIf} ${Cmd} `MessageBox MB_YESNO|MB_ICONQUESTION|MB_DEFBUTTON2|MB_SETFOREGROUND "Also delete your models, chats, settings and network membership?$\n$\nThey are in ${HOME_FOLDER}. If you keep them, a later installation carries on with them." IDYES`
    RMDir /r "${HOME_FOLDER}"
  ${EndIf}
!macroend

# An upgrade runs the old version's uninstaller too, with --updated.
!macro customUnInstall
  ${IfNot} ${isUpdated}
    !insertmacro runSetup remove-from-path
    DeleteRegKey HKCU "${CLASSES}\stagecoach"
    DeleteRegKey HKCU "${CLASSES}\${MODEL_CLASS}"
    DeleteRegValue HKCU "${CLASSES}\.onnx\OpenWithProgids" "${MODEL_CLASS}"
    DeleteRegKey HKCU "${CLASSES}\Applications\${APP_EXECUTABLE_FILENAME}"
    DeleteRegValue HKCU "${CURRENT_VERSION}\Run" "Stagecoach"
    DeleteRegValue HKCU "${CURRENT_VERSION}\Explorer\StartupApproved\Run" "Stagecoach"
    ${If} ${isDeleteAppData}
      RMDir /r "${HOME_FOLDER}"
    ${Else}
      !insertmacro offerToDeleteHome
    ${EndIf}
  ${EndIf}
!macroend
